"""Running a model whose weights no longer change, as fast as the machine's libraries allow."""
