"""A folder for each feature, which checks arguments and traces the user's functions."""
