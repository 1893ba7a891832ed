"""`numguard run --guard`: a guard behind every optimizer of a script that has asked for none."""
