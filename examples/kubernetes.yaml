# A Keel job on three pods, for Kubernetes 1.31 or later. Put in your image and command, then:
#
#     kubectl create secret generic train --from-literal=token="$(openssl rand -hex 32)"
#     kubectl apply -f examples/kubernetes.yaml
#
# A pod that is lost is made again with the same index. Its agent joins the job and takes its ranks back.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Headless, so that pod 0 can be found as train-0.train.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  # Keel takes the node rank from JOB_COMPLETION_INDEX. Both counts are --nnodes.
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # Status 1 counts towards this: a single retired node exits so, and its replacement is needed.
  backoffLimit: 6
  podFailurePolicy:
    rules:
      # Evicted or preempted.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      # Saved, and worth starting again.
      - action: Ignore
        onExitCodes:
          containerName: keel
          operator: In
          values: [75]
      # Bad usage or a bad setting.
      - action: FailJob
        onExitCodes:
          containerName: keel
          operator: In
          values: [2]
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      affinity:
        # A pod's snapshots are copied to the next pod, which must not share its machine.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  batch.kubernetes.io/job-name: train
      containers:
        - name: keel
          image: your-image-with-keel
          # SIGTERM to an agent would end the whole job. This way an eviction only loses the node.
          command: [sh, -c, 'trap "exit 143" TERM; keel run "$@" & wait $!', sh]
          args: [-n, "8", --nnodes, "3", --master-addr, train-0.train, --replace-timeout, 15m, train.py]
          env:
            - name: KEEL_TOKEN
              valueFrom:
                secretKeyRef:
                  name: train
                  key: token
