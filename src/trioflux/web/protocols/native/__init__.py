"""The native session API, whose codec is `trioflux.core.frames`."""
