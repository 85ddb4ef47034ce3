# Generated from run.yaml by `python cluster/generate.py`.
# A cluster for `ray job submit`. It has GPU nodes only while a job asks for them.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rayft-cluster
  labels:
    app.kubernetes.io/part-of: rayft
spec:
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
        volumes:
        - name: shared-memory
          emptyDir:
            medium: Memory
        - name: model-cache
          emptyDir: {}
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
