"""The figures. Each function yields those that its data can support, which may be none."""
