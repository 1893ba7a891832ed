"""What all ops share: the gateway to the extension, arguments, policy and the router."""
