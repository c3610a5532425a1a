"""Which pixels a sample gives, and how training changes them."""
