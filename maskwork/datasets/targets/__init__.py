"""What samples are labelled with: one module for each kind of target, which reads it from raw cells."""
