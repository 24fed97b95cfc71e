"""Stores runs, chats, votes, studies and logins in a database, and queries them."""
