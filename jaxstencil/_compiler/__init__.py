"""The passes between a representation and a code generator."""
