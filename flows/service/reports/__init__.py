"""What people and other programs are told of jobs. Nothing here changes one."""
