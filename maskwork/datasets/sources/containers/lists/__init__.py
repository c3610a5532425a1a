"""CSV lists, however they were saved."""
