"""Transforms that remove or share computation."""
