"""Works on whole networks: adds, finds, describes and removes their layers, and exports them."""
