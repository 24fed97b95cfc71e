"""What a precision loses."""
