"""Everything that is done to a job from outside its attempt. `JobService` is the way in."""
