"""Small programs that every back end must compute as "xla" does. Each primitive has a module."""
