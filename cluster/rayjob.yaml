# Generated from run.yaml by `python cluster/generate.py`.
# What `rayft k8s cluster/run.yaml` prints.
apiVersion: v1
kind: ConfigMap
metadata:
  name: support-bot
  labels:
    app.kubernetes.io/part-of: rayft
data:
  config.yaml: |
    name: support-bot
    storage: s3://YOUR-BUCKET/runs
    model:
      name: meta-llama/Llama-3.1-8B-Instruct
    data:
      train: s3://YOUR-BUCKET/data/train.jsonl
    train:
      batch_size: 128
    parallel:
      workers:
      - 8
      - 32
      device: gpu
      max_wait_s: 604800.0
    mlflow:
      uri: http://mlflow:5000
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: support-bot
  labels:
    app.kubernetes.io/part-of: rayft
spec:
  entrypoint: rayft train /etc/rayft/config.yaml
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        karpenter.sh/do-not-disrupt: 'true'
    spec:
      restartPolicy: Never
      serviceAccountName: rayft
      containers:
      - name: ray-job-submitter
        image: rayft:0.1.0
        resources:
          requests:
            cpu: 500m
            memory: 512Mi
          limits:
            memory: 1Gi
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/capacityType
                operator: NotIn
                values:
                - SPOT
              - key: karpenter.sh/capacity-type
                operator: NotIn
                values:
                - spot
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
            karpenter.sh/do-not-disrupt: 'true'
        spec:
          serviceAccountName: rayft
          terminationGracePeriodSeconds: 110
          containers:
          - name: ray-head
            image: rayft:0.1.0
            resources:
              requests:
                cpu: "4"
                memory: 24Gi
              limits:
                memory: 24Gi
            env:
            - name: HF_HOME
              value: /var/cache/huggingface
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: "100"
            - name: RAY_JOB_STOP_WAIT_TIME_S
              value: "110"
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
            envFrom:
            - secretRef:
                name: rayft
                optional: true
            volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
            - name: model-cache
              mountPath: /var/cache/huggingface
            - name: config
              mountPath: /etc/rayft
          volumes:
          - name: shared-memory
            emptyDir:
              medium: Memory
          - name: model-cache
            emptyDir: {}
          - name: config
            configMap:
              name: support-bot
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                - matchExpressions:
                  - key: eks.amazonaws.com/capacityType
                    operator: NotIn
                    values:
                    - SPOT
                  - key: karpenter.sh/capacity-type
                    operator: NotIn
                    values:
                    - spot
    workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 5
      rayStartParams: {}
      template:
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
            karpenter.sh/do-not-disrupt: 'true'
        spec:
          serviceAccountName: rayft
          terminationGracePeriodSeconds: 110
          containers:
          - name: ray-worker
            image: rayft:0.1.0
            resources:
              requests:
                cpu: "163"
                memory: 1740Gi
                nvidia.com/gpu: "8"
                vpc.amazonaws.com/efa: "32"
              limits:
                memory: 1740Gi
                nvidia.com/gpu: "8"
                vpc.amazonaws.com/efa: "32"
            env:
            - name: HF_HOME
              value: /var/cache/huggingface
            - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
              value: "100"
            - name: RAY_JOB_STOP_WAIT_TIME_S
              value: "110"
            - name: FI_EFA_USE_HUGE_PAGE
              value: "0"
            envFrom:
            - secretRef:
                name: rayft
                optional: true
            volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
            - name: model-cache
              mountPath: /var/cache/huggingface
          volumes:
          - name: shared-memory
            emptyDir:
              medium: Memory
          - name: model-cache
            emptyDir: {}
          nodeSelector:
            node.kubernetes.io/instance-type: p5.48xlarge
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule
          - key: aws.amazon.com/efa
            operator: Exists
            effect: NoSchedule
          - key: spot
            operator: Exists
            effect: NoSchedule
