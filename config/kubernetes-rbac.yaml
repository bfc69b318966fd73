# What a gateway needs to follow k8s:// Services in its own namespace. See docs/kubernetes.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hopwise
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hopwise
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hopwise
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hopwise}
subjects:
  - {kind: ServiceAccount, name: hopwise}
