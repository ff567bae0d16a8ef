"""Makes one worker out of several pods: a Ray cluster that starts, drains and restarts as a whole.

Each member holds a WebSocket to the head. A launcher never repairs the cluster: it exits, and the kubelet restarts it.
"""
