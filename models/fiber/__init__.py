"""Models of a multimode fiber, and the Actors that compute masks through them."""
