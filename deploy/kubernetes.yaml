# This file has never been applied to a cluster: see docs/deploying.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sapwood
spec:
  replicas: 1
  strategy:
    type: Recreate # the new pod needs the old one's GPU and volume
  selector:
    matchLabels: {app: sapwood}
  template:
    metadata:
      labels: {app: sapwood}
    spec:
      # Covers the sleep below, --shutdown-timeout (25 s), and the last events to slow clients.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: sapwood
          image: sapwood:0.1.0
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --config=/etc/sapwood/config.yaml
            - --enable-metrics
          ports:
            - {name: http, containerPort: 30000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # It gets a 503 until the model has loaded. This allows half an hour for that.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          # Fails while a lost worker is being replaced, so that traffic goes elsewhere.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # The server replaces its worker itself. Ten minutes leave it the time to.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 30
          lifecycle:
            preStop: # SIGTERM closes the port, so first let the Service drop this pod
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/sapwood, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm} # for NCCL, under --tp-size
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: sapwood}
        - name: config
          secret: {secretName: sapwood}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sapwood
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: sapwood
spec:
  selector: {app: sapwood}
  ports:
    - {name: http, port: 30000, targetPort: http}
