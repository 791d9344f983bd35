"""What a back end from outside the package is told: descriptions, and scalar programs."""
