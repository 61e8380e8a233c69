"""Request and response handling that all routes share."""
