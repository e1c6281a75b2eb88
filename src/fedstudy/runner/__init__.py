"""Runs variants x trials x arms, resumes, and keeps the results folder."""
