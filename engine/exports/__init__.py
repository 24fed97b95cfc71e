"""What `ui/` may import beside the front and `core/`: a module for each subject, to keep starts quick."""
