"""RLinf's embodied trainer."""
