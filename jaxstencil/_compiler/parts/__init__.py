"""Takes values of the types that generated code lacks apart, into arrays of types that it has."""
