"""`--target mask`: a class for each pixel."""
