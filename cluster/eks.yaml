# Generated from run.yaml by `python cluster/generate.py`.
# What `rayft k8s --eksctl cluster/run.yaml` prints.
apiVersion: eksctl.io/v1alpha5
kind: ClusterConfig
metadata:
  name: rayft
  region: us-east-2
  version: "1.35"
availabilityZones:
- us-east-2a
- us-east-2b
iam:
  podIdentityAssociations:
  - namespace: default
    serviceAccountName: rayft
    createServiceAccount: true
    permissionPolicy:
      Version: "2012-10-17"
      Statement:
      - Effect: Allow
        Action:
        - s3:ListBucket
        Resource:
        - arn:aws:s3:::YOUR-BUCKET
      - Effect: Allow
        Action:
        - s3:GetObject
        Resource:
        - arn:aws:s3:::YOUR-BUCKET/data/*
      - Effect: Allow
        Action:
        - s3:GetObject
        - s3:PutObject
        - s3:DeleteObject
        - s3:AbortMultipartUpload
        Resource:
        - arn:aws:s3:::YOUR-BUCKET/runs/*
  - namespace: default
    serviceAccountName: mlflow
    createServiceAccount: true
    permissionPolicy:
      Version: "2012-10-17"
      Statement:
      - Effect: Allow
        Action:
        - s3:ListBucket
        Resource:
        - arn:aws:s3:::YOUR-BUCKET
      - Effect: Allow
        Action:
        - s3:GetObject
        - s3:PutObject
        - s3:DeleteObject
        - s3:AbortMultipartUpload
        Resource:
        - arn:aws:s3:::YOUR-BUCKET/mlflow/*
  - namespace: kube-system
    serviceAccountName: cluster-autoscaler
    createServiceAccount: true
    wellKnownPolicies:
      autoScaler: true
addons:
- name: eks-pod-identity-agent
- name: aws-ebs-csi-driver
  useDefaultPodIdentityAssociations: true
managedNodeGroups:
- name: system
  instanceType: m6i.4xlarge
  availabilityZones:
  - us-east-2a
  privateNetworking: true
  minSize: 1
  desiredCapacity: 1
  maxSize: 3
  volumeSize: 300
- name: p5-48xlarge-spot
  instanceTypes:
  - p5.48xlarge
  spot: true
  availabilityZones:
  - us-east-2a
  privateNetworking: true
  efaEnabled: true
  minSize: 0
  desiredCapacity: 0
  maxSize: 5
  volumeSize: 1160
  volumeIOPS: 4000
  volumeThroughput: 1000
  labels:
    k8s.amazonaws.com/accelerator: nvidia
  taints:
  - key: nvidia.com/gpu
    value: 'true'
    effect: NoSchedule
  - key: spot
    value: 'true'
    effect: NoSchedule
  propagateASGTags: true
  tags:
    k8s.io/cluster-autoscaler/node-template/resources/nvidia.com/gpu: "8"
    k8s.io/cluster-autoscaler/node-template/resources/vpc.amazonaws.com/efa: "32"
