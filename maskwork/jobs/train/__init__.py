"""Running a job: its folder, resuming, validation and its summary."""
