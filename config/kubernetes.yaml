# Two gateways and their Valkey, in front of every pod labelled `app: vllm`. See docs/deploy.md,
# which also makes the Secret `hopwise` that this needs.
apiVersion: v1
kind: ConfigMap
metadata:
  name: hopwise
data:
  hopwise.toml: |
    [server]
    listen = "0.0.0.0:8700"
    admin_listen = "0.0.0.0:8701"
    admin_token = "file:../secrets/admin-token"
    secret = "file:../secrets/secret"
    # After SIGTERM, keep accepting until every node has dropped this pod from the Service.
    drain_delay = "10s"
    drain_timeout = "5m"

    [pools.main]
    replicas = ["dns+http://hopwise-replicas:8000"]
    # A stream whose pod dies goes on from another.
    resume = true

    [tenants.default]
    keys = ["file:../secrets/api-keys"]

    [store]
    url = "redis://hopwise-valkey:6379"
---
# Headless, so that its name has one address for each ready replica.
apiVersion: v1
kind: Service
metadata:
  name: hopwise-replicas
spec:
  clusterIP: None
  selector: {app: vllm}
  ports: [{name: http, port: 8000}]
---
apiVersion: v1
kind: Service
metadata:
  name: hopwise
spec:
  selector: {app: hopwise}
  ports: [{name: http, port: 8700, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hopwise
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: hopwise}
  template:
    metadata:
      labels: {app: hopwise}
    spec:
      # Longer than drain_delay and drain_timeout together.
      terminationGracePeriodSeconds: 320
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: hopwise}
      containers:
        - name: hopwise
          # Build the Dockerfile, push it, and put its name here.
          image: registry.example.com/hopwise:0.1.0
          args: [serve, --config, /etc/hopwise/config/hopwise.toml]
          ports:
            - {name: http, containerPort: 8700}
            - {name: admin, containerPort: 8701}
          readinessProbe:
            # With no replica, gateways stay in the Service and answer 503 with retry-after.
            httpGet: {path: "/readyz?exclude=replicas", port: admin}
            periodSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
          # No CPU limit: throttling would stall every stream at once.
          resources:
            # server.max_memory follows the memory limit: 1Gi gives 480 MiB, or about 5,000 streams.
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Whole folders: a subPath mount never sees an update.
          volumeMounts:
            - {name: config, mountPath: /etc/hopwise/config, readOnly: true}
            - {name: secrets, mountPath: /etc/hopwise/secrets, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: hopwise}
        - name: secrets
          secret: {secretName: hopwise, defaultMode: 288}  # 0440
        - name: tmp
          emptyDir: {sizeLimit: 1Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hopwise
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: hopwise}
---
apiVersion: v1
kind: Service
metadata:
  name: hopwise-valkey
spec:
  selector: {app: hopwise-valkey}
  ports: [{name: valkey, port: 6379}]
---
# One pod and no disk: while it is away the gateways carry on under local limits.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hopwise-valkey
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: hopwise-valkey}
  template:
    metadata:
      labels: {app: hopwise-valkey}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:9.1-alpine
          args: [valkey-server, --save, "", --maxmemory, 64mb]
          ports: [{name: valkey, containerPort: 6379}]
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
# Valkey has no password here, so only the gateways may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: hopwise-valkey
spec:
  podSelector:
    matchLabels: {app: hopwise-valkey}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: hopwise}
      ports: [{port: 6379}]
