"""What only the portable path needs, where MXNet offers nothing but its library API."""
