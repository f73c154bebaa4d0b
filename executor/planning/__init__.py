"""What the cluster is like, which plan suits it, the proof, and each server's duties.

All of it runs on the client, but for `probe` and `survey.answer` on workers, and `demand` on the
scheduler.
"""
