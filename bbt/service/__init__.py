"""The way to the model: the backend protocol, and the gateway that every request passes."""
