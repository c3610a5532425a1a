# distill_small, with a student that starts as a slice of its teacher. It has been checked for a few steps, and not tuned
# or trained to its end. The rate is the one that suits distill_slim.
extends: distill_small
slice_teacher: true
