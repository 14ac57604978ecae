"""The kernels. Each is a process of its own, which speaks Jupyter's protocol."""
