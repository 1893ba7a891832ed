"""Every private torch API, and every difference between its versions."""
