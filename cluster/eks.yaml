# An EKS cluster for rayft. docs/clusters.md fills in YOUR-BUCKET and passes this to `eksctl create cluster`.
apiVersion: eksctl.io/v1alpha5
kind: ClusterConfig
metadata:
  name: rayft
  region: us-east-2
  version: "1.34"
availabilityZones: [us-east-2a, us-east-2b]

iam:
  withOIDC: true
  serviceAccounts:
    # Runs may read data/, and write only runs/. The nodes' own roles have no access to the bucket.
    - metadata: {name: rayft, namespace: default}
      attachPolicy:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket]
            Resource: arn:aws:s3:::YOUR-BUCKET
          - Effect: Allow
            Action: [s3:GetObject]
            Resource: arn:aws:s3:::YOUR-BUCKET/data/*
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: arn:aws:s3:::YOUR-BUCKET/runs/*
    - metadata: {name: mlflow, namespace: default}
      attachPolicy:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket]
            Resource: arn:aws:s3:::YOUR-BUCKET
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: arn:aws:s3:::YOUR-BUCKET/mlflow/*
    - metadata: {name: cluster-autoscaler, namespace: kube-system}
      wellKnownPolicies: {autoScaler: true}

addons:
  - name: aws-ebs-csi-driver # PostgreSQL's disk
    wellKnownPolicies: {ebsCSIController: true}

managedNodeGroups:
  # On demand, for Ray heads, the operator and MLflow. In the GPUs' zone, as traffic between zones is billed.
  - name: system
    instanceType: m6i.4xlarge
    availabilityZones: [us-east-2a]
    privateNetworking: true
    minSize: 1
    desiredCapacity: 1
    maxSize: 3
    volumeSize: 300

  # EFA works within one zone. With efaEnabled, eksctl also makes a cluster placement group for the
  # nodes and installs the EFA device plugin; it installs NVIDIA's for any GPU type.
  - name: gpu
    instanceTypes: [p5.48xlarge]
    spot: true
    availabilityZones: [us-east-2a]
    privateNetworking: true
    efaEnabled: true
    minSize: 0
    desiredCapacity: 0
    maxSize: 4
    volumeSize: 1000 # the image, the model cache and checkpoint shards on their way to S3
    volumeIOPS: 4000
    volumeThroughput: 1000
    labels:
      k8s.amazonaws.com/accelerator: nvidia-h100 # the autoscaler then waits for a new node's GPUs
    taints:
      - {key: nvidia.com/gpu, value: "true", effect: NoSchedule}
      - {key: spot, value: "true", effect: NoSchedule}
    # With no node to look at, the autoscaler learns from tags what one would offer.
    propagateASGTags: true
    tags:
      k8s.io/cluster-autoscaler/node-template/resources/nvidia.com/gpu: "8"
      k8s.io/cluster-autoscaler/node-template/resources/vpc.amazonaws.com/efa: "32"
