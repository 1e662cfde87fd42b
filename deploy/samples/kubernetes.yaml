apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rollmq-sample-runs
  labels:
    app.kubernetes.io/instance: rollmq-sample
    app.kubernetes.io/component: runs
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: 10Gi
---
apiVersion: v1
kind: Service
metadata:
  name: rollmq-sample-redis
  labels:
    app.kubernetes.io/instance: rollmq-sample
    app.kubernetes.io/component: redis
spec:
  selector:
    app.kubernetes.io/instance: rollmq-sample
    app.kubernetes.io/component: redis
  ports:
  - name: redis
    port: 6379
---
apiVersion: v1
kind: Service
metadata:
  name: rollmq-sample-broker
  labels:
    app.kubernetes.io/instance: rollmq-sample
    app.kubernetes.io/component: broker
spec:
  selector:
    app.kubernetes.io/instance: rollmq-sample
    app.kubernetes.io/component: broker
  ports:
  - name: workers
    port: 5555
  - name: learner
    port: 5556
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollmq-sample-redis
  labels:
    app.kubernetes.io/instance: rollmq-sample
    app.kubernetes.io/component: redis
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/instance: rollmq-sample
      app.kubernetes.io/component: redis
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: rollmq-sample
        app.kubernetes.io/component: redis
    spec:
      restartPolicy: Always
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: redis
        image: redis:7.2
        imagePullPolicy: IfNotPresent
        command:
        - redis-server
        - /keys/redis.conf
        - --dir
        - /keys
        resources:
          limits:
            cpu: '1'
            memory: 2048Mi
        startupProbe:
          tcpSocket:
            port: 6379
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 120
        livenessProbe:
          tcpSocket:
            port: 6379
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          tcpSocket:
            port: 6379
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 3
        volumeMounts:
        - name: keys
          mountPath: /keys
        - name: tmp
          mountPath: /tmp
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
      volumes:
      - name: keys
        secret:
          secretName: rollmq-sample-redis
          defaultMode: 288
      - name: tmp
        emptyDir: {}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollmq-sample-broker
  labels:
    app.kubernetes.io/instance: rollmq-sample
    app.kubernetes.io/component: broker
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/instance: rollmq-sample
      app.kubernetes.io/component: broker
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: rollmq-sample
        app.kubernetes.io/component: broker
    spec:
      restartPolicy: Always
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: broker
        image: rollmq-worker
        imagePullPolicy: IfNotPresent
        command:
        - rollmq
        - broker
        - --run=sample
        - --connect-timeout=300
        - --redis=rediss://rollmq-sample-redis:6379
        - --keys=/keys/broker.key
        - --bind=0.0.0.0:5555
        - --advertise=rollmq-sample-broker:5555
        resources:
          limits:
            cpu: '1'
            memory: 2048Mi
        startupProbe:
          tcpSocket:
            port: 5555
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 120
        livenessProbe:
          tcpSocket:
            port: 5555
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          tcpSocket:
            port: 5555
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 3
        volumeMounts:
        - name: keys
          mountPath: /keys
        - name: tmp
          mountPath: /tmp
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
      volumes:
      - name: keys
        secret:
          secretName: rollmq-sample-broker
          defaultMode: 288
      - name: tmp
        emptyDir: {}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollmq-sample-worker
  labels:
    app.kubernetes.io/instance: rollmq-sample
    app.kubernetes.io/component: worker
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/instance: rollmq-sample
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: rollmq-sample
        app.kubernetes.io/component: worker
    spec:
      restartPolicy: Always
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: worker
        image: rollmq-worker
        imagePullPolicy: IfNotPresent
        command:
        - rollmq
        - worker
        - CartPole-v1
        - --procs=1
        - --run=sample
        - --connect-timeout=300
        - --redis=rediss://rollmq-sample-redis:6379
        - --keys=/keys/worker.key
        - --heartbeat=/tmp/heartbeat
        resources:
          limits:
            cpu: '1'
            memory: 1152Mi
        startupProbe:
          exec:
            command:
            - sh
            - -c
            - find /tmp/heartbeat -mmin -1 | grep -q .
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 120
        livenessProbe:
          exec:
            command:
            - sh
            - -c
            - find /tmp/heartbeat -mmin -1 | grep -q .
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          exec:
            command:
            - sh
            - -c
            - find /tmp/heartbeat -mmin -1 | grep -q .
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 3
        volumeMounts:
        - name: keys
          mountPath: /keys
        - name: tmp
          mountPath: /tmp
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
      volumes:
      - name: keys
        secret:
          secretName: rollmq-sample-worker
          defaultMode: 288
      - name: tmp
        emptyDir: {}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: rollmq-sample-learner
  labels:
    app.kubernetes.io/instance: rollmq-sample
    app.kubernetes.io/component: learner
spec:
  backoffLimit: 20
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
    - action: FailJob
      onExitCodes:
        operator: In
        values:
        - 2
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: rollmq-sample
        app.kubernetes.io/component: learner
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: learner
        image: rollmq-learner
        imagePullPolicy: IfNotPresent
        command:
        - rollmq
        - train
        - CartPole-v1
        - --envs=32
        - --lag=1
        - --steps=200000
        - --workers=0
        - --resume
        - --json
        - --run=sample
        - --connect-timeout=300
        - --redis=rediss://rollmq-sample-redis:6379
        - --keys=/keys/learner.key
        - --heartbeat=/tmp/heartbeat
        - --out=/runs/rollmq-sample
        resources:
          limits:
            cpu: '2'
            memory: 8192Mi
        startupProbe:
          exec:
            command:
            - sh
            - -c
            - find /tmp/heartbeat -mmin -1 | grep -q .
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 120
        livenessProbe:
          exec:
            command:
            - sh
            - -c
            - find /tmp/heartbeat -mmin -1 | grep -q .
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          exec:
            command:
            - sh
            - -c
            - find /tmp/heartbeat -mmin -1 | grep -q .
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 3
        volumeMounts:
        - name: keys
          mountPath: /keys
        - name: tmp
          mountPath: /tmp
        - name: runs
          mountPath: /runs
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
      volumes:
      - name: keys
        secret:
          secretName: rollmq-sample-learner
          defaultMode: 288
      - name: tmp
        emptyDir: {}
      - name: runs
        persistentVolumeClaim:
          claimName: rollmq-sample-runs
