"""Reach a site from another machine, through the user's own ssh. Nothing is installed on the site."""
