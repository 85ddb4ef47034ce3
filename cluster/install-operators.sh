#!/usr/bin/env bash
# Installs KubeRay and the node autoscaler into the cluster of eks.yaml, in kubectl's current context.
set -euo pipefail

cluster=${1:-rayft}
region=${2:-us-east-2}

helm upgrade --install kuberay-operator kuberay-operator --wait \
    --repo https://ray-project.github.io/kuberay-helm --version 1.7.0 \
    --namespace kuberay --create-namespace

# Ray's autoscaler asks for pods; this one starts the nodes for them. Its minor version is the cluster's.
helm upgrade --install cluster-autoscaler cluster-autoscaler --wait \
    --repo https://kubernetes.github.io/autoscaler --namespace kube-system \
    --set image.tag=v1.34.0 --set "autoDiscovery.clusterName=$cluster" --set "awsRegion=$region" \
    --set rbac.serviceAccount.create=false --set rbac.serviceAccount.name=cluster-autoscaler

# eksctl's EFA device plugin does not tolerate the GPU nodes' taints, so no node would offer EFA.
kubectl --namespace kube-system patch daemonset aws-efa-k8s-device-plugin --type merge \
    --patch '{"spec": {"template": {"spec": {"tolerations": [{"operator": "Exists"}]}}}}'
