"""What crews keep in files beside the databases: training artifacts, memory and knowledge."""
