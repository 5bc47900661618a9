"""Goes on PYTHONPATH where no command can be put in front of the job, and for a rehearsal."""
