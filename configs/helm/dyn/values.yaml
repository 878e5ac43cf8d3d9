# Required: an etcd that you run, as etcd://[USER@]HOST:PORT[,HOST:PORT...]/NAME.
discovery: ""
# An existing Secret with the keys link-secret and api-key. It may also have etcd-password and
# hf-token.
secretName: dyn
# How long open requests may take when a pod stops. The pods' grace period follows from it.
drainTimeoutSeconds: 30
imagePullSecrets: []

frontend:
  image: dyn-frontend
  replicas: 2
  args: [] # more flags for `dyn frontend`
  env: []
  resources:
    requests: {cpu: "1", memory: 512Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  volumes: []
  volumeMounts: []

service:
  type: ClusterIP
  port: 8000

worker:
  image: dyn-worker
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  backend: vllm
  # The number of engines. null leaves it to an autoscaler.
  replicas: 1
  # prefill, decode or both. null leaves it to the engine's flags.
  role: null
  # The number of pods that one engine spans.
  nodes: 1
  gpus: 1 # for each pod
  gpuResource: nvidia.com/gpu
  args: [] # more flags for `dyn worker`, including the engine's
  env: []
  resources:
    requests: {cpu: "4", memory: 16Gi}
  sharedMemory: 8Gi
  # A PersistentVolumeClaim for downloaded models. Without one, each new pod downloads its model.
  cacheClaim: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  volumes: []
  volumeMounts: []

# Several kinds of workers, by name. A key of a pool replaces that key of `worker`. Without pools,
# `worker` is the only one.
#   pools:
#     prefill: {role: prefill, replicas: 1}
#     decode: {role: decode, replicas: 3}
pools: {}
