"""The scalar programs that every code generator starts from."""
