"""What skipped work wrote in memory: it is put back, the work is run again, or the job stops and names the value."""
