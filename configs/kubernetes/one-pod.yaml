# `dyn serve` in one pod, behind a Service. It needs no etcd. Build the image from
# configs/Dockerfile on top of your engine's image, and create the API key first:
#   kubectl create secret generic dyn --from-literal=api-key=$(openssl rand -hex 16)
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dyn
spec:
  replicas: 1
  progressDeadlineSeconds: 3600 # covers the download and --dyn-startup-timeout
  # The new pod is ready before the old one drains, which takes a spare GPU. Without one, use
  # `strategy: {type: Recreate}`.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: dyn}
  template:
    metadata:
      labels: {app: dyn}
    spec:
      enableServiceLinks: false # a Service named dyn would set variables that begin with DYN_
      terminationGracePeriodSeconds: 150 # covers the preStop sleep, the drain and the exit
      containers:
        - name: dyn
          image: dyn-worker
          args:
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --backend=vllm
            - --host=0.0.0.0
            - --dyn-drain-timeout=120
            - --dyn-log-format=json
          env:
            - name: DYN_API_KEY
              valueFrom:
                secretKeyRef: {name: dyn, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          # /live responds throughout the download and the engine's start, so this covers only the
          # start of the frontend.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
            failureThreshold: 9 # gives the launcher time to restart a frozen frontend
          lifecycle:
            preStop: # waits until the Service stops sending requests to this pod
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /home/dyn/.cache}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: cache # use a PersistentVolumeClaim so that new pods skip the model download
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: dyn
spec:
  selector: {app: dyn}
  ports:
    - {name: http, port: 8000, targetPort: http}
