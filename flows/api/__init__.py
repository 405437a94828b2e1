"""The methods that `Runtime` and `Client` share. Each is written once, with its command and its route side by side."""
