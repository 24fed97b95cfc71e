"""The page's tabs, each a module or a folder."""
