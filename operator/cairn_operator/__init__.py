"""The operator: resources in, Kubernetes objects and the catalog out."""
