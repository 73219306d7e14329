"""Telling a user of verl what to write in place of verl's keys."""
