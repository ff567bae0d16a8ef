"""Makes one worker out of several pods, which starts, drains and restarts as a whole.

The engine runs on the head of a Ray cluster, or with --no-ray in every pod, and then joins them itself.

Each member holds a WebSocket to the head. A launcher never repairs the cluster: it exits, and the kubelet restarts it.
"""
