"""Distillation's teacher: opening it, storing its features, and slicing a student from it."""
