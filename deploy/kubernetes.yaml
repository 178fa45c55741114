# Replicas on L4 nodes, a worker that builds for them, and CPU workers for TensorRT-RTX.
# It needs the image, two secrets, and PostgreSQL, Valkey and S3 of your own: see docs/deployment.md.
apiVersion: v1
kind: Service
metadata: {name: trtbuild}
spec:
  selector: {app: trtbuild-api}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: trtbuild-api}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a rollout needs no spare GPU
  selector:
    matchLabels: {app: trtbuild-api}
  template:
    metadata:
      labels: {app: trtbuild-api}
    spec:
      enableServiceLinks: false # or the Service above would set TRTBUILD_PORT to a URL
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      terminationGracePeriodSeconds: 45
      nodeSelector: {nvidia.com/gpu.compute.major: "8", nvidia.com/gpu.compute.minor: "9"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: api
          image: registry.example.com/trtbuild:tensorrt
          args: [serve, --device, cuda, --grpc-port, "8001"]
          envFrom:
            - secretRef: {name: trtbuild-stores}
            - secretRef: {name: trtbuild-keys}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            failureThreshold: 30
          livenessProbe: # for a hang: after a fatal CUDA error, the server exits by itself
            httpGet: {path: "/readyz?store=false", port: http}
            timeoutSeconds: 5
          readinessProbe: # loaded engines keep answering while the database is down
            httpGet: {path: "/readyz?store=false", port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop: # keep listening until the Service has stopped sending requests
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: cache, mountPath: /data}
      volumes:
        - {name: cache, emptyDir: {}}
---
# One such Deployment for each kind of GPU.
apiVersion: apps/v1
kind: Deployment
metadata: {name: trtbuild-worker-sm89}
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: trtbuild-worker-sm89}
  template:
    metadata:
      labels: {app: trtbuild-worker-sm89}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      terminationGracePeriodSeconds: 3660 # a worker finishes its builds, which may take an hour
      nodeSelector: {nvidia.com/gpu.compute.major: "8", nvidia.com/gpu.compute.minor: "9"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: registry.example.com/trtbuild:tensorrt
          args: [worker, --flavor, tensorrt, --target, sm89]
          envFrom:
            - secretRef: {name: trtbuild-stores}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          livenessProbe:
            exec: {command: [sh, -c, "find /data/worker-alive -mmin -1 | grep -q ."]}
            initialDelaySeconds: 60
            timeoutSeconds: 5
          volumeMounts:
            - {name: cache, mountPath: /data}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: trtbuild-worker-rtx}
spec:
  replicas: 2
  selector:
    matchLabels: {app: trtbuild-worker-rtx}
  template:
    metadata:
      labels: {app: trtbuild-worker-rtx}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      terminationGracePeriodSeconds: 3660
      nodeSelector: {kubernetes.io/arch: amd64} # TensorRT-RTX has no Arm wheel
      containers:
        - name: worker
          image: registry.example.com/trtbuild:rtx
          args: [worker, --flavor, rtx]
          envFrom:
            - secretRef: {name: trtbuild-stores}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          livenessProbe:
            exec: {command: [sh, -c, "find /data/worker-alive -mmin -1 | grep -q ."]}
            initialDelaySeconds: 60
            timeoutSeconds: 5
          volumeMounts:
            - {name: cache, mountPath: /data}
      volumes:
        - {name: cache, emptyDir: {}}
