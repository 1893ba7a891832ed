"""Every op in plain torch: the oracle of the tests, and the path where no kernel can run."""
